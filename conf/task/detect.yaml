# @package _global_
task: detect
