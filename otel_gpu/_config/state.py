"""The settings in force, which every span reads."""

from __future__ import annotations

from otel_gpu._config.settings import Settings

LEVELS = {"off": 0, "info": 1, "debug": 2}

#: A span is made when its level is at most this. Until the settings are read, every span gets that far.
threshold = LEVELS["debug"]
settings: Settings
#: From `set_level`.
chosen_level: str | None = None
#: Some entry point has set up the export, which may have been shut down since.
exporting_began = False
#: The program has called `configure()`, or its parent has.
configured = False
#: The interpreter is about to end, so no span is made any more.
exiting = False


def read_settings() -> None:
    global settings, threshold
    settings = Settings()
    threshold = 0 if settings.disabled or exiting else LEVELS[chosen_level or settings.level]
