"""The base of every request body, and how a body that does not validate is refused."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from tokenmill.errors import InvalidRequestError

MAX_MESSAGES = 8192
_MAX_PROBLEMS_SHOWN = 5

JsonObject = dict[str, Any]
TextsOrIds = str | list[int] | list[str] | list[list[int]]
ModelName = Annotated[str | None, Field(description="A name from /v1/models.")]


class Strict(BaseModel):
    model_config = ConfigDict(strict=True, defer_build=True)  # Building on first use spares the start-up time.


class Body(Strict):
    @classmethod
    def parse(cls, fields: Mapping[str, Any]) -> Self:
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            problems = error.errors(include_url=False, include_input=False)[:_MAX_PROBLEMS_SHOWN]
            message = " ".join(_describe(problem["loc"], problem["msg"]) for problem in problems)
            raise InvalidRequestError(message, param=_path(problems[0]["loc"])) from None


def _path(location: tuple[int | str, ...]) -> str:
    """Writes a location as `messages[0].role`, without the steps that name a member of a union."""
    steps = [step for step in location if isinstance(step, int) or (step.isidentifier() and step != "str")]
    return "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps).removeprefix(".")


def _describe(location: tuple[int | str, ...], problem: str) -> str:
    problem = problem.removeprefix("Value error, ").partition(" or instance of ")[0]
    return f"{_path(location)}: {problem.rstrip('.')}."
