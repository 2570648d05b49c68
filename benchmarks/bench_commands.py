"""Each command's start-up, on a trivial job. The job counts too."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import allocator_core as ac
from harness import Row, from_samples


def run() -> Iterator[Row]:
    command = str(Path(sys.executable).with_name("allocator-core"))
    with tempfile.TemporaryDirectory() as folder:

        def seconds(*arguments: str) -> float:
            start = time.perf_counter()
            subprocess.run(arguments, cwd=folder, check=True, capture_output=True)
            return time.perf_counter() - start

        Path(folder, "empty.py").touch()
        Path(folder, "blocks.csv").write_text("id,lower,upper,size\na,0,2,64\nb,1,3,64\n")
        with ac.open_backend("host") as backend, ac.Tracer(backend) as tracer:
            backend.allocate(64)
        tracer.snapshot().save(Path(folder, "one.trace"))
        imports = [
            [seconds(sys.executable, "-c", f"import {name}") for _ in range(5)]
            for name in ("allocator_core", "numpy")
        ]
        yield from_samples("`import allocator_core`", "`import numpy`", *imports)
        driver = "import allocator_core as ac; ac.open_backend('opencl')"
        for arguments, label, peer in [
            ("--help", "`import numpy`", "import numpy"),
            ("plan blocks.csv --output offsets.csv", "`import numpy`", "import numpy"),
            ("run empty.py", "`python`", "pass"),
            ("report one.trace --output one.html", "`import numpy`", "import numpy"),
            ("list", "opening `opencl`", driver),
            ("install-driver", "opening `opencl`", driver),
            ("demo", "opening `opencl`", driver),
            ("check memfd", "opening `opencl`", driver),
        ]:
            ours = [seconds(command, *arguments.split()) for _ in range(3)]
            theirs = [seconds(sys.executable, "-c", peer) for _ in range(3)]
            yield from_samples(f"`allocator-core {arguments.split()[0]}`", label, ours, theirs)
