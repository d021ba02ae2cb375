"""Reading a reply by rule. Grading and grouping both come here, through `data.extraction`."""
