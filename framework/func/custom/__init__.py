"""Functions with derivatives of the user's own: `PyLayer`, `custom_jvp` and `custom_vjp`."""
