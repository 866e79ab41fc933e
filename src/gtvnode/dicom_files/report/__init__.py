"""What people look at: the HTML report and the summary picture."""
