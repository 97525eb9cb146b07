"""The `log` section."""

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue

from evopuffer.config.section import Section
from evopuffer.config.values import Positive, Text, Word

SECRET = re.compile(r"(^|api.?|_)key$|token|password|secret|^auth$|authorization|credential", re.IGNORECASE)
_LOGIN_IN_A_URL = re.compile(r"://[^/@]*@")

_Tracker = Annotated[
    Literal["wandb", "tensorboard", "aim", "clearml", "comet_ml", "dvclive", "mlflow", "swanlab", "trackio"], Word
]


def _listed(value: Any) -> Any:
    return [] if value is None else value.replace(",", " ").split() if isinstance(value, str) else value


def _without_secrets(options: Any) -> Any:
    advice = "would be saved with the run; log in with the tracker's own tool or variable"
    for key, value in (
        options.items() if isinstance(options, dict) else enumerate(options) if isinstance(options, list) else ()
    ):
        if SECRET.search(str(key)) or (isinstance(value, str) and _LOGIN_IN_A_URL.search(value)):
            raise ValueError(f"'{key}' {advice}")
        _without_secrets(value)
    return options


class LogConfig(Section):
    trackers: Annotated[list[_Tracker], BeforeValidator(_listed)] = Field(default_factory=list)
    """`wandb`, `tensorboard`, or another of Accelerate's; see [watching.md](watching.md#trackers)."""
    project: Text = "evopuffer"
    """The name that they file the run under."""
    options: Annotated[dict[_Tracker, dict[str, JsonValue]], AfterValidator(_without_secrets)] = Field(
        default_factory=dict
    )
    """By tracker, the arguments that it starts with, such as `wandb: {entity: my-team}`. Keys are refused."""
    timeout: Positive = 60
    """Seconds that a finished run waits for its trackers."""
