"""The built-in graders. `scoring.grading` names them."""
