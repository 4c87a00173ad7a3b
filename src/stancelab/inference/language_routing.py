"""Zero-shot prediction of posts in mixed languages, in which each post gets the default encoder of its own language."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Generic, Self, TypeVar

import numpy as np

from stancelab.core.posts import Posts, clean_text, group_indices_by_value
from stancelab.errors import StanceError, format_list
from stancelab.text.language import OTHER, identify_language
from stancelab.text.language_profile import LanguageProfile

ModelT = TypeVar("ModelT")

_ENGLISH_PROFILE = LanguageProfile(["en"], ["LATIN"])


def _identify_post_language(text: str) -> str | None:
    """Return the language of a clean `text`, `OTHER` if only its script is known, or None if it may be English."""
    if _ENGLISH_PROFILE.find_unreadable_language(text):
        return identify_language(text) or OTHER
    # English slang often resembles another language, by less than the margin that the profile requires.
    return "en" if identify_language(text) == "en" else None


@dataclass(frozen=True)
class LanguageRouter:
    """A function from a post to its route: its language if that has an encoder of its own, and otherwise `OTHER`."""

    # The languages whose encoder is not the multilingual one.
    routed_languages: tuple[str, ...]
    # The language of posts that are too short or ambiguous to identify.
    default_language: str

    @classmethod
    def from_encoder_role(cls, role: str, default_language: str = OTHER) -> Self:
        """Create the router for the default encoders of `role`, or raise `StanceError` if it has none."""
        from stancelab.encoders.hub import ENCODERS_BY_ROLE

        if role not in ENCODERS_BY_ROLE:
            roles = format_list(ENCODERS_BY_ROLE)
            raise StanceError(f'With language="auto", encoder must be one of {roles}, got {role!r}.')
        encoders = ENCODERS_BY_ROLE[role]
        return cls(tuple(language for language in encoders if encoders[language] != encoders[OTHER]), default_language)

    @property
    def default_route(self) -> str:
        """The route of posts that cannot be identified."""
        return self.get_route(self.default_language)

    def get_route(self, language: str) -> str:
        """Return the route of the posts in `language`."""
        return language if language in self.routed_languages else OTHER

    def route_post(self, text: str, context: str) -> str:
        """Return the route of a post. A reply that cannot be identified has the language of its context."""
        language = _identify_post_language(clean_text(text))
        if language is None and context:
            language = _identify_post_language(clean_text(context))
        return self.get_route(language or self.default_language)


@dataclass(frozen=True)
class RoutedModels(Generic[ModelT]):
    """A router, and a model for each of its routes. The model of the default route is the first."""

    router: LanguageRouter
    model_by_route: dict[str, ModelT]

    @classmethod
    def create(cls, router: LanguageRouter, create_model: Callable[[str], ModelT]) -> Self:
        """Call `create_model` with each route of `router`."""
        routes = dict.fromkeys([router.default_route, *router.routed_languages, OTHER])
        return cls(router, {route: create_model(route) for route in routes})

    def get_model(self, language: str) -> ModelT:
        """Return the model of the posts in `language`."""
        return self.model_by_route[self.router.get_route(language)]

    def split_posts(self, posts: Posts) -> Iterator[tuple[np.ndarray, ModelT]]:
        """Yield the row indices of each route that occurs in `posts`, with its model."""
        routes = map(self.router.route_post, posts.texts, posts.contexts)
        for route, row_indices in group_indices_by_value(routes).items():
            yield row_indices, self.model_by_route[route]
