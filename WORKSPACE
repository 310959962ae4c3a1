# Not "twinattn": Bazel puts this name on Python's path, where it would hide the package.
workspace(name = "org_twinattn")

load("//bazel:workspace.bzl", "twinattn_workspace")

twinattn_workspace()
