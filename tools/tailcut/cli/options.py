"""Options that several commands have."""

from pathlib import Path
from typing import Annotated

from typer import Option

AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
Host = Annotated[str, Option(help="Address to listen on. The ports have no authentication.")]
PredictorFolder = Annotated[
    Path | None, Option("--predictor", metavar="DIR", help="A trained predictor. Default: the shipped one.")
]
