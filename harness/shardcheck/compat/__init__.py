"""Every private name of torch, pytest and Python that the harness uses, a module for each subject.

Each use says why nothing public will do. A test fails when upstream changes one.
"""
