"""Says what each `--train_type` quantizes and trains."""

from typing import NamedTuple


class Recipe(NamedTuple):
    """Holds keys of `QUANTIZERS` and `ADAPTERS`. Without an adapter or new layers, every weight is trained."""

    quantizer: str | None = None
    adapter: str | None = None
    adds_layers: bool = False

    @property
    def trains_all(self) -> bool:
        return not (self.adapter or self.adds_layers)


RECIPES = {
    "full": Recipe(),
    "lora": Recipe(None, "lora"),
    "qlora": Recipe("bnb", "lora"),
    "custom_lora": Recipe(None, "lora"),
    "custom_qlora": Recipe("bnb", "lora"),
    "hqq_lora": Recipe("hqq", "lora"),
    "hqq_dora": Recipe("hqq", "dora"),
    "bnb_dora": Recipe("bnb", "dora"),
    "bnb_llama_pro": Recipe("bnb", adds_layers=True),
    "hqq_llama_pro": Recipe("hqq", adds_layers=True),
}
