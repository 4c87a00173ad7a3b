"""Finds near duplicates, such as retweets and texts that differ in a few characters, in time linear in the posts."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
from rapidfuzz.distance import Levenshtein
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from stancelab.core.posts import group_indices_by_value, normalize_context, normalize_for_deduplication, split_context

# In UTF-8 bytes, without spaces or punctuation. Shorter texts that differ in one character are distinct posts.
_MIN_NEAR_DUPLICATE_BYTES = 30
_MAX_EDITS_PER_CHARACTER = 0.1
# A retweet that a platform truncated is matched by a prefix of this many characters.
_TRUNCATED_PREFIX_CHARACTERS = 60
_SHINGLE_BYTES = 5
_HASH_COUNT = 24
_MIN_SHARED_HASH_COUNT = 6
_TEXT_BATCH_SIZE = 4096


def _compute_minhash_signatures(texts: Sequence[str]) -> np.ndarray:
    """Return an array of shape (len(texts), _HASH_COUNT).

    Two texts agree in a column with a probability equal to the Jaccard similarity of their shingles.
    """
    random_integers = np.random.default_rng(0).integers(2**63, size=_HASH_COUNT, dtype=np.uint64)
    odd_multipliers = random_integers * np.uint64(2) + np.uint64(1)
    signatures = np.empty((len(texts), _HASH_COUNT), np.uint64)
    padding = b" " * _SHINGLE_BYTES
    for start in range(0, len(texts), _TEXT_BATCH_SIZE):
        batch = [text.encode(errors="ignore") + padding for text in texts[start : start + _TEXT_BATCH_SIZE]]
        byte_values = np.frombuffer(b"".join(batch), np.uint8).astype(np.uint64)
        text_offsets = np.cumsum([0, *map(len, batch)])[:-1]
        shingles = sum(np.roll(byte_values, -shift) << np.uint64(8 * shift) for shift in range(_SHINGLE_BYTES))
        shingles = shingles * odd_multipliers[0]
        shingles ^= shingles >> np.uint64(29)
        for hash_index, multiplier in enumerate(odd_multipliers):
            # A shingle that starts in the padding gets the maximum value, so that it is never the minimum.
            hashes = np.where(byte_values == ord(" "), np.uint64(2**64 - 1), shingles * multiplier)
            signatures[start : start + len(batch), hash_index] = np.minimum.reduceat(hashes, text_offsets)
    return signatures


def _find_candidate_pairs(texts: Sequence[str]) -> set[tuple[int, int]]:
    """Return the index pairs of texts that have similar signatures.

    Near duplicates are adjacent when sorted by three of their hashes, so each text needs a fixed number of comparisons.
    """
    signatures = _compute_minhash_signatures(texts)
    pairs = set()
    for hash_index in range(_HASH_COUNT):
        sorted_indices = np.lexsort([signatures[:, (hash_index + offset) % _HASH_COUNT] for offset in (2, 1, 0)])
        left_indices = sorted_indices[:-1]
        right_indices = sorted_indices[1:]
        is_similar = (signatures[left_indices] == signatures[right_indices]).sum(1) >= _MIN_SHARED_HASH_COUNT
        lower_indices = np.minimum(left_indices, right_indices)[is_similar]
        higher_indices = np.maximum(left_indices, right_indices)[is_similar]
        pairs |= set(zip(lower_indices.tolist(), higher_indices.tolist(), strict=True))
    return pairs


def _find_edit_distance_pairs(keys: list[str]) -> Iterator[tuple[int, int]]:
    """Yield the index pairs of `keys` that are within `_MAX_EDITS_PER_CHARACTER` of each other."""
    long_key_indices = [
        index for index, key in enumerate(keys) if len(key.encode(errors="ignore")) >= _MIN_NEAR_DUPLICATE_BYTES
    ]
    long_keys = [keys[index] for index in long_key_indices]
    for left_index, right_index in _find_candidate_pairs(long_keys):
        left_key = long_keys[left_index]
        right_key = long_keys[right_index]
        max_distance = int(_MAX_EDITS_PER_CHARACTER * max(len(left_key), len(right_key)))
        if Levenshtein.distance(left_key, right_key, score_cutoff=max_distance) <= max_distance:
            yield long_key_indices[left_index], long_key_indices[right_index]


def _find_truncation_pairs(keys: list[str], truncated_keys: set[str]) -> Iterator[tuple[int, int]]:
    """Yield the index pairs of `keys` that share a prefix, and of which the first is in `truncated_keys`."""
    index_by_prefix = {}
    for index, key in enumerate(keys):
        if key in truncated_keys and len(key) >= _TRUNCATED_PREFIX_CHARACTERS:
            index_by_prefix[key[:_TRUNCATED_PREFIX_CHARACTERS]] = index
    for index, key in enumerate(keys):
        prefix = key[:_TRUNCATED_PREFIX_CHARACTERS]
        if prefix in index_by_prefix:
            yield index_by_prefix[prefix], index


def find_connected_components(node_count: int, edges: Sequence[tuple[int, int]]) -> np.ndarray:
    """Return the component ID of each node of an undirected graph, as an array of shape (node_count,)."""
    endpoints = np.array(edges, int).reshape(-1, 2).T
    adjacency_matrix = sparse.coo_array((np.ones(len(edges)), endpoints), (node_count, node_count))
    component_ids: np.ndarray = connected_components(adjacency_matrix)[1]
    return component_ids


def cluster_near_duplicates(texts: Sequence[str]) -> np.ndarray:
    """Return a cluster ID for each text, which its near duplicates share."""
    keys = [normalize_for_deduplication(text) for text in texts]
    row_indices_by_key = group_indices_by_value(keys)
    unique_keys = list(row_indices_by_key)
    truncated_keys = {key for key, text in zip(keys, texts, strict=True) if "…" in text[-30:] or text.endswith("...")}
    edges = [*_find_edit_distance_pairs(unique_keys), *_find_truncation_pairs(unique_keys, truncated_keys)]
    component_ids = find_connected_components(len(unique_keys), edges)
    cluster_ids = np.empty(len(texts), int)
    for component_id, row_indices in zip(component_ids.tolist(), row_indices_by_key.values(), strict=True):
        cluster_ids[row_indices] = component_id
    return cluster_ids


def split_clusters_by_context(cluster_ids: np.ndarray, contexts: Sequence[str]) -> np.ndarray:
    """Return new cluster IDs, which differ for replies that have different contexts."""
    if not any(contexts):
        return cluster_ids
    keys = zip(cluster_ids.tolist(), map(normalize_context, contexts), strict=True)
    id_by_key: dict[tuple[int, str], int] = {}
    return np.array([id_by_key.setdefault(key, len(id_by_key)) for key in keys], int)


def find_shared_posts(
    cluster_ids: np.ndarray, contexts: Sequence[str], other_cluster_ids: np.ndarray, other_contexts: Sequence[str]
) -> np.ndarray:
    """Return a mask of the posts that have a near duplicate among the others, with a matching context.

    An empty context matches any, and an empty root matches any root, since a file may hold only part of a thread.
    """
    is_shared = np.isin(cluster_ids, other_cluster_ids)
    if not (any(contexts) and any(other_contexts)):
        return is_shared
    root_keys_by_reply = defaultdict(set)
    for cluster_id, context in zip(other_cluster_ids.tolist(), other_contexts, strict=True):
        root_key, parent_key = map(normalize_context, split_context(context))
        root_keys_by_reply[cluster_id, parent_key].add(root_key)
    for row in np.flatnonzero(is_shared).tolist():
        root_key, parent_key = map(normalize_context, split_context(contexts[row]))
        if parent_key and (cluster_ids[row], "") not in root_keys_by_reply:
            root_keys = root_keys_by_reply.get((cluster_ids[row], parent_key), set())
            is_shared[row] = not root_keys.isdisjoint(["", root_key]) if root_key else bool(root_keys)
    return is_shared
