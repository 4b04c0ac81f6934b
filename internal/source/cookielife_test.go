package source

import (
	"math/rand/v2"
	"net/http"
	"testing"
	"time"
)

func TestDatesOfAnyLayout(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 1))
	for range 2000 {
		date := time.Unix(random.Int64N(3e9), 0).UTC()
		for _, layout := range []string{http.TimeFormat, time.RFC850, time.ANSIC, "2006 Jan 2 15:4:5"} {
			if read, valid := parseDate(date.Format(layout)); !valid || !read.Equal(date) {
				t.Fatalf("%s is read as %v", date.Format(layout), read)
			}
		}
	}
}
