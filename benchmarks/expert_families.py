"""Checks every family with experts against transformers and peft: `python -m benchmarks.expert_families`."""

import sys
import tempfile
import traceback
from pathlib import Path

from tests.support.lm import mixtures


def faults_of(family):
    with tempfile.TemporaryDirectory() as folder:
        checks = [mixtures.check_products_and_loads, mixtures.check_balancing_loss, mixtures.check_anatomy]
        for check in [*checks, lambda plain: mixtures.check_adapters(plain, Path(folder))]:
            try:
                check(mixtures.tiny_mixture(family))
            except Exception as error:
                place = traceback.extract_tb(error.__traceback__)[-1]
                yield f"{Path(place.filename).name}:{place.lineno}: {error!r:.200}"


def main(families):
    failed = 0
    for family in families:
        faults = list(faults_of(family))
        failed += bool(faults)
        print(family, *faults or ["ok"], sep="\n  " if faults else " ", flush=True)
    print(f"{len(families) - failed} of {len(families)} families pass.")
    return failed > 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or list(mixtures.all_families())))
