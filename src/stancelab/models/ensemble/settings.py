"""Settings of `kind: ensemble`."""

from collections.abc import Callable, Mapping
from itertools import chain
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from stancelab.core.settings import AnyModelSettings, DistillableSettings, ModelSettings
from stancelab.errors import StanceError
from stancelab.utils.validation import UnitIntervalFloat


class EnsembleSettings(DistillableSettings):
    """The members of an ensemble, and its optional cascade."""

    # The member models: one list, or a list for each of the languages en, zh and other.
    members: Annotated[
        dict[Literal["en", "zh", "other"], Annotated[list[AnyModelSettings], Field(min_length=1)]],
        BeforeValidator(lambda value: {"other": value} if isinstance(value, list) else value),
    ]
    # The fallback model of a cascade, which predicts only the posts with the lowest top-two margins.
    second_opinion: AnyModelSettings | None = None
    # The fraction of the validation posts that the cascade passes to its fallback model.
    doubtful_share: UnitIntervalFloat = 0.15

    @classmethod
    def expand_nested_models(cls, values: dict[str, Any], expand: Callable[[Any], Any]) -> dict[str, Any]:
        """Return `values` with `expand` applied to the teacher, the fallback model and each member."""

        def expand_list(members: Any) -> Any:
            return list(map(expand, members)) if isinstance(members, list) else members

        values = dict(super().expand_nested_models(values, expand))
        if values.get("second_opinion"):
            values["second_opinion"] = expand(values["second_opinion"])
        if isinstance(values.get("members"), dict):
            values["members"] = {language: expand_list(members) for language, members in values["members"].items()}
        elif "members" in values:
            values["members"] = expand_list(values["members"])
        return values

    @classmethod
    def list_saved_members(cls, values: Mapping[str, Any]) -> list[Mapping[str, Any]]:
        """Return the members of all languages in saved settings, followed by the fallback model."""
        members = values["members"]
        if isinstance(members, dict):
            members = [member for language_members in members.values() for member in language_members]
        return [*members, values["second_opinion"]] if values.get("second_opinion") else members

    def get_fallback_fraction(self) -> float:
        """Return the fraction of posts that the cascade passes to its fallback model."""
        return self.doubtful_share

    def get_members(self, language: str) -> list[ModelSettings]:
        """Return the models to train for `language`, with nested ensembles flattened and fallback members last."""
        members_by_language = {str(name): members for name, members in self.members.items()}
        leaf_models = []
        for member in members_by_language.get(language, members_by_language["other"]):
            leaf_models += self._apply_teacher(member).get_members(language)
        if self.teacher and not any(isinstance(model, DistillableSettings) for model in leaf_models):
            raise StanceError(
                f"No member of {self.name} can learn from a teacher, but model.teacher is {self.teacher.name}. "
                "Add a word net or svm to model.members."
            )
        return leaf_models + self.get_fallback_members(language)

    def _apply_teacher(self, member: ModelSettings) -> ModelSettings:
        """Return `member` with the ensemble's teacher, if it supports distillation and has no teacher yet."""
        if not (self.teacher and isinstance(member, DistillableSettings)) or member.teacher:
            return member
        return member.model_copy(update={"teacher": self.teacher, "max_taught": self.max_taught})

    def get_fallback_members(self, language: str) -> list[ModelSettings]:
        """Return the fallback members of the cascade for `language`."""
        return self.second_opinion.get_members(language) if self.second_opinion else []

    @model_validator(mode="after")
    def _require_default_language(self) -> "EnsembleSettings":
        if "other" not in self.members:
            raise ValueError("a mapping from languages to members must have the key `other`")
        return self

    @model_validator(mode="after")
    def _reject_nested_cascades(self) -> "EnsembleSettings":
        for model in chain([self.second_opinion], *self.members.values()):
            if model and getattr(model, "second_opinion", None):
                raise StanceError(
                    f"{model.name} sets second_opinion, but only the outermost ensemble can be a cascade. "
                    f"Specify it as {{model:{model.name},second_opinion:null}}."
                )
        return self
