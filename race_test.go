//go:build race

package consistentring_test

const underRaceDetector = true
