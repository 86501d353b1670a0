"""What the lists of models say about each."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tokenmill.llm import prompts
from tokenmill.llm.infill import Infill
from tokenmill.types.observation import ModelInfo

if TYPE_CHECKING:
    from tokenmill.llm.served import ServedModel


@dataclass(frozen=True)
class ModelSummary:
    """It holds neither weights nor a tokenizer, so it is kept for a model that is not loaded."""

    info: ModelInfo  # Before the first load, the sizes are planned ones, and whatever is measured is zero.
    sampling: Mapping[str, float]  # These are the operator's defaults.
    chat_template: str
    can_infill: bool

    @classmethod
    def of(cls, model: "ServedModel") -> "ModelSummary":
        return cls(model.info, model.settings.sampling, prompts.chat_template(model), bool(Infill.find(model)))
