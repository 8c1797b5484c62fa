"""What can be told about a model without running it: shapes, types, data flow, and what each input is for."""
