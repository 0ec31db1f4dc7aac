"""Capture of the attributes of live objects, and their restoration into equivalent fresh ones.

The objects become a flat table of nodes. The table is pickled with persistent ids for the references between nodes
and out-of-band buffers for large arrays. The pickle names no global, so loading it calls nothing: objects are rebuilt
only by the node kinds of this package, from the classes and functions that ``symbols`` permits.
"""

from sb3_paper_algos.serialization.object_graph.capture import capture_graph
from sb3_paper_algos.serialization.object_graph.graph import Root
from sb3_paper_algos.serialization.object_graph.origins import Origins
from sb3_paper_algos.serialization.object_graph.restore import prepare_graph

__all__ = ["Origins", "Root", "capture_graph", "prepare_graph"]
