def audit(*args):
    return []
