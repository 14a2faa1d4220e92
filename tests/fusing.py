"""Has a plan with fuse=True fuse every op that can be, whatever that measures."""

from checkmate_py._rewrites import fusion
from checkmate_py._torch.private_inductor import Compiled


def fuse_everything(patch, compiles=True):
    def every_site(graph, *_):
        return [node.name for region in fusion.regions(graph)[1] for node in region.members]

    patch.setattr("checkmate_py._planning.search.fusion_sites", every_site)
    patch.setattr("checkmate_py._planning.search._FUSED_FAVOUR_S", 1e9)
    if not compiles:
        leave_uncompiled(patch)


def leave_uncompiled(patch):
    """A kernel is the function that Inductor would be given, which saves seconds for each."""

    def as_it_is(function, *_):
        return Compiled(function, lambda _: True, lambda: None)

    patch.setattr("checkmate_py._rewrites.fusion.kernels._forms", {})
    patch.setattr("checkmate_py._torch.private_inductor.compile_function", as_it_is)
