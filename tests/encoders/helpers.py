"""Builds small, randomly initialized encoders of each architecture, and a small training set."""

import json
import string

import torch
import transformers

from stancelab.encoders.hub import find_encoder
from tests.helpers import read_sample_columns

MODEL_DIMENSIONS = {"hidden_size": 64, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 96}
DEBERTA_V3_OPTIONS = {
    "relative_attention": True,
    "share_att_key": True,
    "position_biased_input": False,
    "norm_rel_ebd": "layer_norm",
    "position_buckets": 256,
    "pos_att_type": ["p2c", "c2p"],
    "pooler_hidden_size": 64,
}
# The extra config options of each model type that the int8 and GPU backends support.
OPTIONS_BY_MODEL_TYPE = {"bert": {}, "roberta": {}, "xlm-roberta": {}, "mpnet": {}, "deberta-v2": DEBERTA_V3_OPTIONS}
# The last text is long enough for several relative positions to share a bucket.
TEXTS = ["a", "i love working from home", "we should not", "the long one " * 25]
OVERLONG_TEXT = "too long " * 200
HYPOTHESIS = "i am for it"


def get_single_target_columns(row_count=30):
    """Return the columns of the first `row_count` sample posts about remote work."""
    columns = read_sample_columns()
    indices = [index for index, target in enumerate(columns["Target"]) if target == "Remote work"][:row_count]
    return {name: [column[index] for index in indices] for name, column in columns.items()}


def make_character_tokenizer(lowercase=True):
    """Return a WordPiece tokenizer whose vocabulary has only lowercase letters and a few symbols."""
    letters = string.ascii_lowercase
    tokens = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", "[MASK]", *letters, *"[]<>/", *(f"##{letter}" for letter in letters)]
    vocabulary = {token: token_id for token_id, token in enumerate(tokens)}
    return transformers.BertTokenizer(vocab=vocabulary, do_lower_case=lowercase)


def save_encoder(directory, model, tokenizer):
    """Save `model` and `tokenizer` to `directory`, and return their `EncoderSource`."""
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return find_encoder(str(directory), "en")


def save_random_encoder(directory, model_type="bert", tokenizer=None):
    """Save an NLI model of `model_type`, and return its `EncoderSource`."""
    torch.manual_seed(0)
    labels = dict(enumerate(["neutral", "contradiction", "entailment"]))
    config = transformers.AutoConfig.for_model(
        model_type,
        vocab_size=70,
        id2label=labels,
        initializer_range=0.12,
        **MODEL_DIMENSIONS,
        **OPTIONS_BY_MODEL_TYPE[model_type],
    )
    tokenizer = tokenizer or make_character_tokenizer()
    if model_type != "bert":
        tokenizer.model_input_names = ["input_ids", "attention_mask"]
        tokenizer.init_kwargs["model_input_names"] = tokenizer.model_input_names
    return save_encoder(directory, transformers.AutoModelForSequenceClassification.from_config(config), tokenizer)


def save_t5_encoder(directory):
    """Save an encoder-decoder model, and return its `EncoderSource`."""
    vocabulary = [("<pad>", 0.0), ("</s>", 0.0), ("<unk>", 0.0)]
    vocabulary += [(character, -5.0) for character in "▁" + string.ascii_letters]
    config = transformers.T5Config(vocab_size=len(vocabulary), d_model=16, d_kv=8, d_ff=16, num_layers=2, num_heads=2)
    tokenizer = transformers.T5Tokenizer(vocab=vocabulary, extra_ids=0)
    return save_encoder(directory, transformers.T5Model(config), tokenizer)


def save_bertweet_encoder(directory):
    """Save a model whose tokenizer is implemented in Python, and return its `EncoderSource`."""
    directory.mkdir()
    tokens = [*string.ascii_letters, *(f"{letter}@@" for letter in string.ascii_letters)]
    (directory / "vocab.txt").write_text("".join(f"{token} 1\n" for token in tokens))
    (directory / "bpe.codes").write_text("x y 1\n")
    (directory / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "BertweetTokenizer"}))
    config = transformers.RobertaConfig(
        vocab_size=120, max_position_embeddings=130, type_vocab_size=1, **MODEL_DIMENSIONS
    )
    transformers.RobertaModel(config).save_pretrained(directory)
    return find_encoder(str(directory), "en")
