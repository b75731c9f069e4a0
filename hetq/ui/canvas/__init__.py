"""The graph as the tables of boxes, wires and colours that the browser draws."""
