"""Classes of whole images, from files that list them: tables, lists and Label Studio's exports."""
