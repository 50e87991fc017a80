"""The same exchange, started from a Ray driver.

raybootstrap submit -- python examples/mpi/from_driver.py
"""

from pathlib import Path

from raybootstrap.job import mpirun

mpirun(["python", str(Path(__file__).with_name("exchange.py").relative_to(Path.cwd()))])
print("the driver goes on")
