"""The base of what users declare: knobs, contracts and quantization formats."""

from collections.abc import Mapping
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any, Generic, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, ValidationInfo, field_validator

from numerics.errors import ShimsError, unknown

E = TypeVar("E")

if TYPE_CHECKING:

    class Choice(Generic[E]):
        """A field that is given as a member of an enum or as its text, and that always holds the member."""

        def __get__(self, instance: object, owner: type) -> E: ...

        def __set__(self, instance: object, value: E | str) -> None: ...

else:
    Choice = Annotated[E, None]


def choice(default: StrEnum | None, description: str | None = None) -> Any:
    """The default of a `Choice`."""
    return Field(default=default, description=description)


class SettingError(ValidationError, ShimsError):
    """Both pydantic's error and ours."""

    def __str__(self) -> str:
        faults = []
        for fault in self.errors():
            why = str(fault["ctx"]["error"]) if fault["type"] == "value_error" else fault["msg"]
            field = ".".join(map(str, fault["loc"]))
            given = "" if fault["type"] == "missing" else f" cannot be {fault['input']!r:.80}"
            faults.append(f"{field}{given}: {why}" if field else why)
        return f"{self.title}: {'; '.join(faults)}"


class Settings(BaseModel):
    """Frozen, and closed to unknown fields."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @field_validator("*", mode="before")
    @classmethod
    def _true_is_no_number(cls, value: object, about: ValidationInfo) -> object:
        if isinstance(value, bool) and cls.model_fields[about.field_name or ""].annotation in (int, float):
            raise ValueError("it takes a number")
        return value

    if not TYPE_CHECKING:  # the type checker makes each subclass's signature from its fields

        def __init__(self, /, **values):
            try:
                super().__init__(**values)
            except ValidationError as error:
                faults = error.errors()
                for fault in faults:
                    if fault["type"] == "extra_forbidden" and len(fault["loc"]) == 1:
                        why = ValueError(unknown("field", fault["loc"][0], type(self).model_fields))
                        fault.update(type="value_error", loc=(), ctx={"error": why})
                raise SettingError.from_exception_data(error.title, faults) from None

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """Unlike pydantic's, it checks the update."""
        copy = super().model_copy(update=update, deep=deep)
        return type(self)(**{name: vars(copy)[name] for name in copy.model_fields_set})
