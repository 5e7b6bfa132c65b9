"""From a trained model to detections, as fast as the device allows."""
