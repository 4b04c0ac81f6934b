package source

import (
	"net/http"
	"path"
	"slices"
	"strings"
)

// IsPageLoad reports whether a browser asks for a page to show.
// It goes by Accept where browsers send no Sec-Fetch headers, as over plain HTTP. A prefetched page may never be shown.
func IsPageLoad(header http.Header) bool {
	if header.Get("Sec-Purpose") != "" || header.Get("Purpose") != "" {
		return false
	}
	if destination := header.Get("Sec-Fetch-Dest"); destination != "" {
		return destination == "document"
	}
	return strings.HasPrefix(header.Get("Accept"), "text/html") && header.Get("Upgrade-Insecure-Requests") != ""
}

var (
	assetDestinations = []string{"script", "style", "font", "image", "worker", "sharedworker"}
	assetExtensions   = strings.Fields(".js .mjs .css .wasm .woff .woff2 .ttf .otf .png .jpg .jpeg .gif .svg .webp .avif .ico")
)

// IsForAsset reports whether a request with a header and a path is for a script, style, font or image.
func IsForAsset(header http.Header, urlPath string) bool {
	if slices.Contains(assetDestinations, header.Get("Sec-Fetch-Dest")) {
		return true
	}
	return slices.Contains(assetExtensions, strings.ToLower(path.Ext(urlPath))) && !IsPageLoad(header)
}
