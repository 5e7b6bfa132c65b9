name: supernet # for task=search
cells: ${size.search.cells}
