"""The HTML pages: the report on runs, and the page of estimated shares.

`stancelab.report` is both this package and the public function in `api.py`. Importing any module of the package binds
that name to the package, so the package itself is callable.
"""

import sys
from types import ModuleType

from stancelab.report.api import report


class _CallablePackage(ModuleType):
    __call__ = staticmethod(report)
    # `inspect.signature` and `inspect.unwrap` follow this attribute.
    __wrapped__ = staticmethod(report)


sys.modules[__name__].__class__ = _CallablePackage
