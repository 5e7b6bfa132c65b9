# @package _global_
nas: nas_do
