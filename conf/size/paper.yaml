# @package _global_
# The model of the detector's file, on the schedule of the dataset's. A dataset without one gets CEASC's for VisDrone.
