from liger_kernel.ops.geglu import LigerGELUMulFunction

DONATED = ["gate", "up"]


def forward(gate, up):
    return LigerGELUMulFunction.apply(gate, up)
