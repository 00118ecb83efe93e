"""What depends on the model of the chip."""

import os

NAME = os.environ["EMULATED_NPU_CHIP"]

# Plain "Ascend910B" is first generation; "Ascend910B1" to "Ascend910B4" are not.
IS_FIRST_GENERATION = NAME in {"Ascend910A", "Ascend910B", "Ascend910ProA", "Ascend910ProB", "Ascend910PremiumA"}

TOTAL_MEMORY = (32 if IS_FIRST_GENERATION or NAME == "Ascend910B4" else 64) * 2**30
