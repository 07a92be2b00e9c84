"""`to_jax`. Only this package imports JAX."""

from ...core.errors import import_extra

import_extra("jax", "jax")
