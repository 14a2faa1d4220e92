"""Write MobileNet-V2's problem and a schedule to data/. Further options are those of `checkmate-py solve`."""

from _script import run

if __name__ == "__main__":
    run("mobilenet_v2", budget="40%")
