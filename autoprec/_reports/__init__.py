"""Reports on what ran in which precision, and on what it cost in accuracy."""

from autoprec._reports.audit import audit
from autoprec._reports.explain import explain

__all__ = ["audit", "explain"]
