name: fpn
