import os

# These are read on import. SkyRL's generator has no outside calls of its own, and imports no Ray.
os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", RAY_ENABLE_AUTO_CONNECT="0", WANDB_MODE="disabled")
