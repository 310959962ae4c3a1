"""Stands in for rules_java."""

def local_java_repository(**_attributes):
    pass
