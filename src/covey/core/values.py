"""The kinds of value that settings take, and the base of every section of a job."""

from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

Count = Annotated[int, Field(ge=1, strict=True)]
Share = Annotated[float, Field(ge=0, lt=1, strict=True)]
Positive = Annotated[float, Field(gt=0, strict=True)]
Bound = Annotated[float, Field(ge=-1e15, le=1e15)]
Kind = Literal["number", "date", "category"]
Problem = Literal["binary", "multiclass", "regression"]

Unit = Literal["record", "person", "node"]
NAME = r"^\w(?:[\w .&-]{0,98}\w)?$"  # of a member or party; it is safe as a folder's name too
FACTORY = r"\w[\w.]*:\w+"
TABLE_ENDINGS = (".csv", ".tsv", ".xlsx", ".xlsm", ".xls", ".parquet", ".pq")


def _low_then_high(ends: tuple[float, float]) -> tuple[float, float]:
    if ends[0] >= ends[1]:
        raise ValueError("write the lower end first, as in [0, 100]")
    return ends


Range = Annotated[tuple[Bound, Bound], AfterValidator(_low_then_high)]


class Section(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True
    )
