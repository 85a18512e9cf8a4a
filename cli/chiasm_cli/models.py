"""`chiasm models`: the table of families."""

from chiasm.models.registry import FAMILIES
from chiasm.settings import Settings


async def run(_: Settings) -> None:
    print(f"{'model_type':<15}{'Takes':<20}Models")
    for model_type, family in FAMILIES.items():
        takes = ", ".join(["text", *(family.vision.placeholders if family.vision else ())])
        print(f"{model_type:<15}{takes:<20}{family.models}")
