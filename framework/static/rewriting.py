"""The former path of `framework.programs.copying`."""

from framework.programs.copying import in_primitives as in_primitives
