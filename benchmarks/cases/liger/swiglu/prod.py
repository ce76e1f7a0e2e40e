from liger_kernel.ops.swiglu import LigerSiLUMulFunction

DONATED = ["gate", "up"]


def forward(gate, up):
    return LigerSiLUMulFunction.apply(gate, up)
