"""`chiasm models`: prints the supported architectures."""

from chiasm.models.registry import FAMILIES
from chiasm.settings import Settings


async def run(_: Settings) -> None:
    print(f"{'model_type':<15}{'Inputs':<20}Models")
    for model_type, family in FAMILIES.items():
        inputs = ", ".join(["text", *(family.vision.placeholders if family.vision else ())])
        print(f"{model_type:<15}{inputs:<20}{family.models}")
