"""The kernels that an RTX 3090 gets, on a Hopper card: `python -m tests.support.consumer bench --synthetic`.

They take sm_86's tiles and matrix instructions, and none starts early. The card's own speed remains.
"""

import os

if __name__ == "__main__":
    os.environ["DISABLE_MMA_V3"] = "1"  # Triton's own switch

    from laguna_cli.main import main
    from laguna_core.platform import device

    device.capability = lambda _: 86
    main()
