"""Running what `torch.compile` makes of a program, with no GPU.

Dynamo and the backend compile as they would for a user, with capture set aside. What they return is Python that calls
ops and launches Triton kernels, so it is captured, and run for real, as any other program is.
"""

from structeq.frontends.compiled.compilation import Compilation as Compilation
