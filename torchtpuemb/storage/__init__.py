"""Where rows are kept: `Stack` holds them, `Span` moves one table's, and `TableView` is what users see."""
