name: none
source: null # with target, a shift of your own: shift.source=[bright,dull] shift.target=[dark]
target: null
