"""Labels for rasters that are drawn in a GIS: GeoJSON, GeoPackage and shapefiles."""
