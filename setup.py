"""Installs frontends/ as relay_sparse.frontends. Everything else is in pyproject.toml.

In a checkout, the link relay_sparse/frontends gives the same name to Python and the type checker.
"""

from setuptools import find_packages, setup

FRONTENDS = "relay_sparse.frontends"

setup(
    packages=[
        *find_packages(include=["relay_sparse*"], exclude=[f"{FRONTENDS}*"]),
        FRONTENDS,
        *(f"{FRONTENDS}.{name}" for name in find_packages("frontends")),
    ],
    package_data={"relay_sparse.driver.bundle": ["*.c", "*.h"]},
    package_dir={"relay_sparse": "relay_sparse", FRONTENDS: "frontends"},
)
