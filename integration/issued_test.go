package integration

import (
	"fmt"
	"net/http"
	"testing"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/rig"
)

func TestAFleetWithADynamicPoolFindsWhatLiesBelowAnUpload(t *testing.T) {
	t.Parallel()
	names := startResolver(t)
	names.set("app.test", startPool(t, 3).addresses...)
	site := names.ringOf(names.srv("app.test"), "key tus /files/\nkey header X-User", "")
	caddys := startFleet(newStore(t).start(), site)
	for i := range 30 {
		upload := fmt.Sprint("/files/upload-", i)
		request, err := http.NewRequest(http.MethodPost, "http://"+caddys[0].Site+"/files/", nil)
		must(t, err)
		request.Header.Set("X-Answer", "Location: "+upload)
		created, err := rig.Fetch(caddys[0].client, request)
		must(t, err)
		if got := caddys[1].where(upload+"/thumbnail", "X-User", keyName(i)); got != created.Body {
			t.Fatalf("%s is on %s, and its thumbnail was asked of %s", upload, created.Body, got)
		}
	}
}
