//go:build !race

package consistentring_test

const underRaceDetector = false
