from .reporting.measurements import diagnose_for_report as diagnosis_of  # noqa: F401  forward
from .reporting.measurements import explain_examples as explained  # noqa: F401  forward
from .reporting.measurements import ledgers_for as ledgers_for  # noqa: F401  forward
from .reporting.measurements import typical_examples as typical_examples  # noqa: F401  forward
